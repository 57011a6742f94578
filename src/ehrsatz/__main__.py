from ehrsatz.cli import main

main()
