/* The logarithm of the gamma function, and its derivatives. */
#ifndef RUSH_CPU_GAMMA_H
#define RUSH_CPU_GAMMA_H

/* As the operator log_gamma. */
double real_log_gamma(double x, double order);

#endif
