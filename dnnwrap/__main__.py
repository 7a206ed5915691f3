from dnnwrap.cli import main

main()
