# shellcheck shell=bash
# Stand-ins for libcuda and libnvrtc that run CUDA source on the CPU (gpu-tests/cuda/emulator), and
# NVIDIA's own compiler and disassembler, with which tests check the machine code.

cuda_install_emulator() {
    local source=$HEEDFUL_ROOT/gpu-tests/cuda/emulator id dir
    if ! command -v g++ >/dev/null; then
        echo "with-devices: the CUDA emulator needs g++" >&2
        return 1
    fi
    # A folder for each version of the source, so that checkouts can share the tools.
    id=$({ cat "$source"/* "${BASH_SOURCE[0]}" && g++ --version; } | cksum | cut -d ' ' -f 1)
    dir=$HEEDFUL_TOOLS/cuda-emulator-$id
    if [ ! -d "$dir" ]; then
        echo "with-devices: building the CUDA emulator in $dir"
        local build=(g++ -std=c++20 -march=x86-64-v3 -ffp-contract=off -Wall -Wextra -Werror
            -fPIC -shared -z nodelete)
        rm -rf "$dir.part" && mkdir "$dir.part"
        "${build[@]}" -O3 -fcf-protection=none -fno-semantic-interposition \
            "$source"/{driver,block}.cpp -o "$dir.part/libcuda.so"
        "${build[@]}" -DBUILD_ID="$id" "$source/nvrtc.cpp" -o "$dir.part/libnvrtc.so"
        cp "$source"/{kernel,block}.h "$dir.part"
        mv "$dir.part" "$dir"
    fi
    export LD_LIBRARY_PATH=$dir${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

cuda_install_compiler() {
    local nvrtc=13.0.88 nvdisasm=13.2.86
    local dir=$HEEDFUL_TOOLS/nvrtc-$nvrtc-nvdisasm-$nvdisasm
    if [ ! -d "$dir" ]; then
        echo "with-devices: installing NVRTC and nvdisasm in $dir"
        rm -rf "$dir.part"
        python3 -m pip install --quiet --disable-pip-version-check --no-deps --target "$dir.part" \
            "nvidia-cuda-nvrtc==$nvrtc" "nvidia-cuda-nvdisasm==$nvdisasm"
        # The first name that is looked for, so that this folder can come before the stand-in's.
        ln -s libnvrtc.so.13 "$dir.part/nvidia/cu13/lib/libnvrtc.so"
        mv "$dir.part" "$dir"
    fi
    export HEEDFUL_CUDA_TOOLKIT=$dir/nvidia/cu13
}

if [ "$(uname -sm)" = "Linux x86_64" ]; then
    cuda_install_emulator
    cuda_install_compiler
else
    echo "with-devices: the CUDA emulator runs only on x86-64 Linux"
fi
