from tplocal.app.main import main

main()
