"""`python -m headrace.load_tests` is `headrace-bench`."""

from headrace.load_tests.cli import main

main()
