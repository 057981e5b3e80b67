from truestep.cli import main

main()
