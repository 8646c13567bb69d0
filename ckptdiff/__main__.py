from ckptdiff.cli import main

main()
