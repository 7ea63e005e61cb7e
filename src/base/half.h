/* Conversions between float and the two 16-bit formats, rounding to nearest even. */
#ifndef RUSH_BASE_HALF_H
#define RUSH_BASE_HALF_H

#include <stdint.h>
#include <string.h>

static inline uint32_t float_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

static inline float float_from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

static inline float float_from_bf16(uint16_t h) {
    return float_from_bits((uint32_t)h << 16);
}

static inline uint16_t bf16_from_float(float x) {
    uint32_t bits = float_bits(x);
    if ((bits & 0x7fffffffU) > 0x7f800000U)
        return 0x7fc0;
    return (uint16_t)((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

static inline float float_from_f16(uint16_t h) {
    uint32_t sign = (uint32_t)(h & 0x8000U) << 16;
    uint32_t magnitude = h & 0x7fffU;
    if (magnitude >= 0x7c00U) /* infinity or NaN */
        return float_from_bits(sign | 0x7f800000U | (magnitude << 13));
    if (magnitude < 0x0400U) /* subnormal: a count of 2^-24 */
        return float_from_bits(sign | float_bits((float)magnitude * 0x1p-24F));
    return float_from_bits(sign | ((magnitude << 13) + ((127U - 15U) << 23)));
}

static inline uint16_t f16_from_float(float x) {
    uint32_t sign = (float_bits(x) >> 16) & 0x8000U;
    uint32_t magnitude = float_bits(x) & 0x7fffffffU;
    if (magnitude > 0x7f800000U)
        return (uint16_t)(sign | 0x7e00U);
    if (magnitude >= float_bits(65520.0F))
        return (uint16_t)(sign | 0x7c00U);
    if (magnitude < float_bits(0x1p-14F)) /* floats near 0.5 are 2^-24 apart, as subnormals are */
        return (uint16_t)(sign | (float_bits(float_from_bits(magnitude) + 0.5F) & 0x7ffU));
    magnitude += 0xfffU + ((magnitude >> 13) & 1U);
    return (uint16_t)(sign | ((magnitude - ((127U - 15U) << 23)) >> 13));
}

#endif
