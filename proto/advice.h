/* Sentences that the daemon and gpufusectl both say. */
#pragma once

#define ADVICE_INSTALL_DRIVER                                                                      \
    "install your GPU's OpenCL driver, or for the CPU `pip install 'gpufuse[cpu]'` or "            \
    "`apt install pocl-opencl-icd`"
#define ADVICE_NO_DEVICE                                                                           \
    "there is no OpenCL device; " ADVICE_INSTALL_DRIVER "; `gpufusectl doctor` may say more"
