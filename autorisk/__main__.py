from autorisk.cli import main

main()
