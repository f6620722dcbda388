// SPDX-License-Identifier: GPL-2.0

/* Makes the abstraction a module that drivers share. */

#include <linux/module.h>

#include "exports_generated.h"

MODULE_DESCRIPTION("Rust abstraction over ib_core");
MODULE_LICENSE("GPL");
