# PART 1. THE RECIPE ===============================================================================
# It ends with the loop, `Loop.epoch`. Skip what is marked [fast] to read `speedy` alone.
# `speedy` is the recipe of hlb-CIFAR10 v0.5.0 (tysam-code). `fast` builds on airbench (Keller
# Jordan) and on the hiverge and Fulcrum speedruns. All descend from David Page's cifar10-fast.
