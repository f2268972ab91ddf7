"""Planning, launching and running a sharded model. Not a public API: import from `tplocal`."""
