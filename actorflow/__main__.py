from actorflow._cli import main

main()
