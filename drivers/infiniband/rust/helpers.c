// SPDX-License-Identifier: GPL-2.0

/* The headers to bind, and wrappers of the inlines and macros that Rust cannot call. */

#include <linux/dma-mapping.h>
#include <linux/hmm.h>
#include <linux/if_arp.h>
#include <linux/memcontrol.h>
#include <linux/mmu_notifier.h>
#include <linux/netdevice.h>
#include <linux/sched/mm.h>
#include <linux/sched/signal.h>
#include <linux/semaphore.h>
#include <linux/workqueue.h>
#include <net/netlink.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_umem.h>
#include <rdma/ib_verbs.h>
#include <rdma/rdma_netlink.h>
#include <rdma/uverbs_ioctl.h>

#define UVERBS_MODULE_NAME ib_rust
#include <rdma/uverbs_named_ioctl.h>

struct ib_umem *rdma_helper_umem_get_va(struct ib_device *device, unsigned long address,
					size_t size, int access)
{
	return ib_umem_get_va(device, address, size, access);
}

struct device *rdma_helper_device_of(struct ib_device *device)
{
	return &device->dev;
}

struct ib_device *rdma_helper_device_from(struct device *device)
{
	return rdma_device_to_ibdev(device);
}

pgprot_t rdma_helper_pgprot_noncached(struct vm_area_struct *vma)
{
	return pgprot_noncached(vma->vm_page_prot);
}

struct nlattr *rdma_helper_nla_nest_start_noflag(struct sk_buff *message, int type)
{
	return nla_nest_start_noflag(message, type);
}

int rdma_helper_nla_nest_end(struct sk_buff *message, struct nlattr *start)
{
	return nla_nest_end(message, start);
}

void rdma_helper_nla_nest_cancel(struct sk_buff *message, struct nlattr *start)
{
	nla_nest_cancel(message, start);
}

struct net_device *rdma_helper_netdev_of(const void *notifier_info)
{
	return netdev_notifier_info_to_dev(notifier_info);
}

/* Any user can make a virtual interface with any address, but not one with a parent device. */
bool rdma_helper_port_wants_netdev(struct ib_device *device, u32 port, struct net_device *netdev,
				   const u8 *mac)
{
	struct net_device *bound = ib_device_get_netdev(device, port);

	dev_put(bound);
	return !bound && netdev->type == ARPHRD_ETHER && netdev->dev.parent &&
	       !memcmp(netdev->perm_addr, mac, ETH_ALEN);
}

bool rdma_helper_netdev_is_up(struct net_device *netdev)
{
	return ib_get_curr_port_state(netdev) == IB_PORT_ACTIVE;
}

u32 rdma_helper_netdev_mtu(struct net_device *netdev)
{
	return READ_ONCE(netdev->mtu);
}

void rdma_helper_sema_init(struct semaphore *semaphore, int count)
{
	sema_init(semaphore, count);
}

void rdma_helper_init_delayed_work(struct delayed_work *work, work_func_t function)
{
	INIT_DELAYED_WORK(work, function);
}

bool rdma_helper_queue_delayed_work(struct delayed_work *work, unsigned long delay)
{
	return queue_delayed_work(system_dfl_wq, work, delay);
}

struct workqueue_struct *rdma_helper_alloc_paging_workqueue(bool urgent)
{
	/* A fault may wait for ever, so as many as possible run at once. */
	if (urgent)
		return alloc_workqueue("ib_rust_fault", WQ_UNBOUND | WQ_HIGHPRI, WQ_MAX_ACTIVE);
	return alloc_workqueue("ib_rust_prefetch", WQ_UNBOUND, 0);
}

/* Returns what was charged before, for rdma_helper_end_charging(). */
void *rdma_helper_charge_to(struct mm_struct *mm)
{
	return set_active_memcg(get_mem_cgroup_from_mm(mm));
}

void rdma_helper_end_charging(void *before)
{
	mem_cgroup_put(set_active_memcg(before));
}

bool rdma_helper_is_being_killed(void)
{
	return fatal_signal_pending(current);
}

unsigned int rdma_helper_hmm_pfn_to_map_order(unsigned long pfn)
{
	return hmm_pfn_to_map_order(pfn);
}

int rdma_helper_map_hmm_pfn(struct device *device, unsigned long pfn, dma_addr_t *address)
{
	if (is_pci_p2pdma_page(hmm_pfn_to_page(pfn)))
		return -EFAULT;
	*address = dma_map_phys(device, hmm_pfn_to_phys(pfn), PAGE_SIZE,
				pfn & HMM_PFN_WRITE ? DMA_BIDIRECTIONAL : DMA_TO_DEVICE,
				DMA_ATTR_REQUIRE_COHERENT);
	return dma_mapping_error(device, *address);
}

void rdma_helper_unmap_hmm_pfn(struct device *device, unsigned long pfn, dma_addr_t address)
{
	dma_unmap_phys(device, address, PAGE_SIZE,
		       pfn & HMM_PFN_WRITE ? DMA_BIDIRECTIONAL : DMA_TO_DEVICE,
		       DMA_ATTR_REQUIRE_COHERENT);
	/* The processor's dirty bit knows nothing of the device's writes. */
	if (pfn & HMM_PFN_WRITE)
		set_page_dirty(compound_head(hmm_pfn_to_page(pfn)));
}

int rdma_helper_notifier_insert(struct mmu_interval_notifier *notifier, struct mm_struct *mm,
				unsigned long start, unsigned long bytes,
				const struct mmu_interval_notifier_ops *ops)
{
#ifdef CONFIG_INFINIBAND_ON_DEMAND_PAGING
	return mmu_interval_notifier_insert(notifier, mm, start, bytes, ops);
#else
	return -EOPNOTSUPP;
#endif
}

void rdma_helper_notifier_remove(struct mmu_interval_notifier *notifier)
{
#ifdef CONFIG_INFINIBAND_ON_DEMAND_PAGING
	mmu_interval_notifier_remove(notifier);
#endif
}

bool rdma_helper_notifier_range_blockable(const struct mmu_notifier_range *range)
{
	return mmu_notifier_range_blockable(range);
}

void rdma_helper_notifier_set_seq(struct mmu_interval_notifier *notifier, unsigned long seq)
{
#ifdef CONFIG_INFINIBAND_ON_DEMAND_PAGING
	mmu_interval_set_seq(notifier, seq);
#endif
}

bool rdma_helper_notifier_read_retry(struct mmu_interval_notifier *notifier, unsigned long seq)
{
#ifdef CONFIG_INFINIBAND_ON_DEMAND_PAGING
	return mmu_interval_read_retry(notifier, seq);
#else
	return true;
#endif
}

int rdma_helper_hmm_range_fault(struct hmm_range *range, unsigned long timeout)
{
	if (!IS_ENABLED(CONFIG_INFINIBAND_ON_DEMAND_PAGING))
		return -EOPNOTSUPP;
	return hmm_range_fault_unlocked_timeout(range, timeout);
}

/* Device memory, with a method of the driver's own. Only macros can declare one. */
struct rdma_helper_dm {
	struct ib_dm dm;
	int (*call)(struct rdma_helper_dm *dm, struct ib_udata *udata);
};

enum rdma_helper_dm_ids {
	RDMA_HELPER_METHOD_DM_CALL = UVERBS_ID_DRIVER_NS,
	RDMA_HELPER_ATTR_DM_CALL_HANDLE = UVERBS_ID_DRIVER_NS_WITH_UHW,
};

static int UVERBS_HANDLER(RDMA_HELPER_METHOD_DM_CALL)(struct uverbs_attr_bundle *attrs)
{
	struct rdma_helper_dm *dm = uverbs_attr_get_obj(attrs, RDMA_HELPER_ATTR_DM_CALL_HANDLE);

	return dm->call(dm, &attrs->driver_udata);
}

DECLARE_UVERBS_NAMED_METHOD(RDMA_HELPER_METHOD_DM_CALL,
			    UVERBS_ATTR_IDR(RDMA_HELPER_ATTR_DM_CALL_HANDLE, UVERBS_OBJECT_DM,
					    UVERBS_ACCESS_READ, UA_MANDATORY),
			    UVERBS_ATTR_UHW());

ADD_UVERBS_METHODS(dm_methods, UVERBS_OBJECT_DM, &UVERBS_METHOD(RDMA_HELPER_METHOD_DM_CALL));

const struct uapi_definition *rdma_helper_dm_definitions(void)
{
	static const struct uapi_definition definitions[] = {
		UAPI_DEF_CHAIN_OBJ_TREE(UVERBS_OBJECT_DM, &dm_methods),
		{}
	};

	return definitions;
}
