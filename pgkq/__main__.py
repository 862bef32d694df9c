from pgkq.cli import main

main()
