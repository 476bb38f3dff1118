from ktrt.cli import main

main()
