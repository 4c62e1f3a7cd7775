# shellcheck shell=bash
# Mesa's lavapipe, a Vulkan driver that runs on the CPU. Sourced by scripts/with-devices.
#
# Debian 12's own lavapipe ends long loops in silence, so a newer one comes from conda-forge, and
# with it the Vulkan loader, which a fresh machine may lack.

heedful_lavapipe=$HEEDFUL_TOOLS/lavapipe-26.2.3

if [ ! -e "$heedful_lavapipe/installed" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "with-devices: installing the software Vulkan driver needs micromamba in PATH"
        exit 3
    fi
    echo "with-devices: installing the software Vulkan driver in $heedful_lavapipe"
    rm -rf "$heedful_lavapipe"
    micromamba create --yes --quiet --prefix "$heedful_lavapipe" \
        --override-channels --channel conda-forge mesa-lavapipe=26.2.3 libvulkan-loader
    # The loader gets a folder to itself, so that conda's other libraries hide none of the system's.
    mkdir "$heedful_lavapipe/loader"
    ln -s ../lib/libvulkan.so.1 "$heedful_lavapipe/loader/"
    touch "$heedful_lavapipe/installed"
fi

export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$heedful_lavapipe/loader
VK_ICD_FILENAMES=$heedful_lavapipe/share/vulkan/icd.d/lvp_icd.$(uname -m).json
export VK_ICD_FILENAMES
# Mesa's layer for choosing among GPUs looks for a display, and complains if there is none.
export NODEVICE_SELECT=1
unset heedful_lavapipe
