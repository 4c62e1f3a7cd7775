# Sourced by the check of the C API. It puts CMake and Ninja on the path,
# in a virtual environment outside the checkout, and sets the flags of its tests.
tools=${HEEDFUL_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/heedful/tools}
[ -x "$tools/cmake/bin/python" ] || python3 -m venv "$tools/cmake"
export PATH=$tools/cmake/bin:$PATH CMAKE_GENERATOR=Ninja PIP_DISABLE_PIP_VERSION_CHECK=1
pip install --quiet cmake==4.5.1 ninja==1.13.2

export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$(realpath ..)/target}
warnings=(-Wall -Wextra -Wpedantic -Werror)
