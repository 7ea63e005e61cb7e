"""What `precision=` and `keep_fp32=` ask for, and the error that it costs."""
