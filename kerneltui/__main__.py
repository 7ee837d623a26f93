from kerneltui.cli import main

main()
