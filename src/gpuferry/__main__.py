from gpuferry.cli import main

main()
