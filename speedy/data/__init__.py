# PART 3. DATA IN, RESULTS OUT =====================================================================
# Checks, readers, the download, `train` and the command line. Nothing here changes how it learns.
