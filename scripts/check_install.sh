#!/usr/bin/env bash
# Install the committed project as a wheel with no extra, and from a git URL with [cpu], each in a fresh
# environment outside the checkout; then run the demo and a preset by name.
set -euo pipefail
project=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
python=python$(cat "$project/.python-version")
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"

check_install() {
  "$python" -m venv environment
  environment/bin/pip install --quiet "$1"
  environment/bin/relood demo --out demo
  environment/bin/relood train --config small --out run --data.root demo/images/train --trainer.max_steps 2
  environment/bin/relood evaluate --model run --benchmark demo/suite/suite.yaml --detector knn
  environment/bin/relood sweep --config losses --out sweep --list
  environment/bin/relood data check cifar10 --data-root . || [ $? = 2 ]
  test -s demo/report.html
  test -f environment/lib/python*/site-packages/relood/py.typed
  rm -rf environment demo run
  echo "Works: $1"
}

git clone --quiet "$project" source
"$python" -m pip wheel --quiet --no-deps --wheel-dir wheel ./source
check_install wheel/relood-*.whl
check_install "relood[cpu] @ git+file://localhost$project"
