"""`tplocal connect`: what each client has to be told about a running instance."""
