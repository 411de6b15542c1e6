"""Statistics that compare samples and kernels. No Gram matrix is stored, so memory is linear."""
