# PART 2. THE SPEED ================================================================================
# The same step in less time. A fast path is first compared with the plain one. If it differs or
# fails, the run says so in one line and goes on without it.
