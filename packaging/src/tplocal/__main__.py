from tplocal.app.cli import main

main()
