/* Drivers that are installed, but that no ICD file names: NVIDIA's, which container runtimes mount
 * without its file, and Intel's for CPUs, which pip puts under the prefix that holds this program.
 *
 * The one way to name a driver that every OpenCL loader takes is a folder in OCL_ICD_VENDORS, which
 * it reads once. So the loader starts on a temporary folder, which has the system's files and ours.
 * Whoever has chosen drivers with that variable gets no others. */
#pragma once

/* Must come before the first call of OpenCL. */
void drivers_load(void);
