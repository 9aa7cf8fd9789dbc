from actorcomm.cli import main

main()
