name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      matrix:
        python: ["3.14", "3.15"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # The SLURM tests need root, and a host name that resolves to loopback.
      - run: |
          sudo sed -i "1i 127.0.0.1 $(hostname)" /etc/hosts
          sudo --preserve-env env "PATH=$PATH" bash .ci/run
