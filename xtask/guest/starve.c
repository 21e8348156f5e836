// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Stand-ins for the kernel's allocating functions, for a kernel without fault injection. The lab
 * renames a built module's imports to these, and each place that calls one then fails twice.
 */

#include <linux/dma-mapping.h>
#include <linux/module.h>

static struct site {
	unsigned long address, calls;
} sites[256];
static DEFINE_SPINLOCK(lock);

/* The first call fails, and the third: in a loop that is tried again, the second item. */
static bool starves(const char *function, unsigned long caller)
{
	guard(spinlock_irqsave)(&lock);
	for (struct site *site = sites; site < sites + ARRAY_SIZE(sites); site++) {
		if (site->address && site->address != caller)
			continue;
		site->address = caller;
		if (++site->calls != 1 && site->calls != 3)
			return false;
		pr_info("starved %s at %pS\n", function, (void *)caller);
		return true;
	}
	WARN_ONCE(true, "too many places allocate");
	return false;
}

/* On x86-64 all of their arguments are in these six registers. */
#define STARVE_IF(function, failure, allocates)                                          \
	long real_##function(long, long, long, long, long, long) asm(#function);         \
	long starve_##function(long, long, long, long, long, long);                      \
	long starve_##function(long a, long b, long c, long d, long e, long f)           \
	{                                                                                \
		if ((allocates) && starves(#function, _RET_IP_))                         \
			return failure;                                                  \
		return real_##function(a, b, c, d, e, f);                                \
	}                                                                                \
	EXPORT_SYMBOL(starve_##function)
#define STARVE(function, failure) STARVE_IF(function, failure, true)

STARVE(__kmalloc_noprof, 0);
STARVE(alloc_etherdev_mqs, 0);
STARVE(alloc_workqueue_noprof, 0);
STARVE(devm_kmalloc, 0);
STARVE(dma_alloc_attrs, 0);
STARVE(dma_map_page_attrs, DMA_MAPPING_ERROR);
STARVE(napi_build_skb, 0);
STARVE(page_pool_alloc_frag, 0);
STARVE(page_pool_create, -ENOMEM);
STARVE(pci_alloc_irq_vectors, -ENOMEM);
STARVE(pci_save_state, -ENOMEM);
STARVE(pcim_iomap_regions, -ENOMEM);
STARVE(register_netdev, -ENOMEM);
STARVE(request_threaded_irq, -ENOMEM);
/* With a size of 0 it frees. */
STARVE_IF(rust_helper_krealloc_node_align, 0, b);
STARVE(rust_helper_request_irq, -ENOMEM);

MODULE_DESCRIPTION("Failing allocations for the lab");
MODULE_LICENSE("Dual MIT/GPL");
