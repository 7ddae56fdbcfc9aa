# PART 1. THE RECIPE ===============================================================================
# All three recipes, leading up to the loop, `RecipeLoop.epoch`. What is marked [fast] is not in
# `speedy`. To read one recipe alone, open the project's reference/speedy.py or reference/fast.py.
# `speedy` is the recipe of hlb-CIFAR10 v0.5.0 (tysam-code). `fast` builds on airbench (Keller
# Jordan) and on the hiverge and Fulcrum speedruns. All descend from David Page's cifar10-fast.
