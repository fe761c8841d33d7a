#!/usr/bin/env bash
# Lints the shell, Java, Go and Python here, in bench/matrix and in tools/packaging.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
# shellcheck source=tools/tests/outside/paths.sh
source "$here/paths.sh"
"$here/install.sh"
export RUFF_CACHE_DIR=$outside/ruff MYPY_CACHE_DIR=$outside/mypy

cd "$here/../../.."
shellcheck tools/tests/outside/*.sh bench/matrix/run tools/packaging/*/*.sh tools/packaging/debian/{postinst,prerm,postrm}

# The two warnings left out are about Kafka's jars.
javac -Xlint:all,-path,-classfile -Werror -proc:none -d "$outside/classes" "$here"/java/*.java

cd "$here/go"
diff /dev/null <(gofmt -d . 2>&1)
go vet ./...

for directory in "$here/python" "$here/../../../bench/matrix"; do
    cd "$directory"
    "$outside/venv/bin/ruff" format --check --quiet --config "$here/python/pyproject.toml"
    "$outside/venv/bin/ruff" check --quiet --config "$here/python/pyproject.toml"
    "$outside/venv/bin/mypy" --no-error-summary --config-file "$here/python/pyproject.toml" .
done
