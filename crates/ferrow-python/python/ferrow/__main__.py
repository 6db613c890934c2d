"""`python -m ferrow`."""

from ferrow._command import main

main()
