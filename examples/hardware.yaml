# H100s with half the usual network: one 200 Gb/s port for each chip.
version: 1
name: our-h100
base: h100
scale_out_bandwidth: 25G  # bytes/s, one way
