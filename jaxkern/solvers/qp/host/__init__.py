"""The decomposition method for an eager call on a CPU, with its outer loops on the host.

The host only selects indices and updates vectors. SMO and the matrix entries run in executables
whose shapes do not depend on the problem, so a new data set rarely compiles anything.

1. `batch` chooses the sizes, and distributes the problems to threads.
2. `refinement` alternates a check of the recomputed gradient with a round of working sets.
3. `active_set` solves the working sets of one round, in float32 if that is accurate enough.
4. `columns` multiplies columns of the matrix, with a cache if they are expensive.
"""
