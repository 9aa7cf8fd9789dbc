"""Arrays as the rest of the package sees them: dtypes, layouts, buffers and the C kernels."""
