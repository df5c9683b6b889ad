"""The peers of the speed suite. Each library is imported only when it runs."""
