// SPDX-License-Identifier: GPL-2.0

/* The headers to bind, and wrappers of the inlines and macros that Rust cannot call. */

#include <linux/if_arp.h>
#include <linux/netdevice.h>
#include <linux/semaphore.h>
#include <linux/workqueue.h>
#include <net/netlink.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_umem.h>
#include <rdma/ib_verbs.h>
#include <rdma/rdma_netlink.h>
#include <rdma/uverbs_ioctl.h>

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
