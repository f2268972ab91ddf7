"""`tplocal bench`: the launch that it measures, and its report."""
