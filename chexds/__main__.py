from chexds.cli import main

main()
