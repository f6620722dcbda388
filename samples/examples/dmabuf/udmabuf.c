// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Tests a GPU library's registration path without a GPU. Such a library gets a dma-buf from the
 * GPU's driver, and passes it to ibv_reg_dmabuf_mr. Here udmabuf exports the dma-buf instead, and
 * nothing after gpu_alloc can tell.
 * Build it with: gcc -o udmabuf udmabuf.c -libverbs
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <linux/udmabuf.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#define POOL_BYTES (1 << 20)
#define TENSOR_OFFSET 0x3100
#define TENSOR_BYTES 65536

struct gpu_memory {
	int dmabuf;
	/* What the GPU's code would call it. No page of this process is there. */
	uint64_t device_pointer;
	/* In place of the GPU's own copy functions. */
	char *view;
};

/* In place of an allocation and its export, such as cuMemGetHandleForAddressRange. */
static struct gpu_memory gpu_alloc(size_t bytes)
{
	struct udmabuf_create request = { .flags = UDMABUF_FLAGS_CLOEXEC, .size = bytes };
	struct gpu_memory memory = { .device_pointer = 0x7e0000000000 };
	int pages = memfd_create("gpu", MFD_ALLOW_SEALING), exporter;

	if (pages < 0 || ftruncate(pages, bytes) || fcntl(pages, F_ADD_SEALS, F_SEAL_SHRINK))
		err(1, "memfd");
	memory.view = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, pages, 0);
	if (memory.view == MAP_FAILED)
		err(1, "mmap");
	exporter = open("/dev/udmabuf", O_RDWR);
	if (exporter < 0)
		err(1, "/dev/udmabuf");
	request.memfd = pages;
	memory.dmabuf = ioctl(exporter, UDMABUF_CREATE, &request);
	if (memory.dmabuf < 0)
		err(1, "UDMABUF_CREATE");
	close(exporter);
	close(pages);
	return memory;
}

/* The path under test. The IOVA must have the same offset within a page as the dma-buf's offset. */
static struct ibv_mr *register_gpu_memory(struct ibv_pd *pd, const struct gpu_memory *memory,
					  uint64_t offset, size_t bytes)
{
	return ibv_reg_dmabuf_mr(pd, offset, bytes, memory->device_pointer + offset, memory->dmabuf,
				 IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
}

static void *made(const char *call, void *object)
{
	if (!object)
		err(1, "%s", call);
	return object;
}

static void move_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, enum ibv_qp_state state, int mask)
{
	attr->qp_state = state;
	errno = ibv_modify_qp(qp, attr, IBV_QP_STATE | mask);
	if (errno)
		err(1, "ibv_modify_qp");
}

/* An RC QP that is connected to itself, on either link layer. */
static struct ibv_qp *loopback_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr init = {
		.qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq, .sq_sig_all = 1,
		.cap = { .max_send_wr = 1, .max_send_sge = 1 },
	};
	struct ibv_qp *qp = made("ibv_create_qp", ibv_create_qp(pd, &init));
	struct ibv_qp_attr attr = {
		.port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num, .timeout = 18, .retry_cnt = 7,
		.ah_attr = { .port_num = 1, .is_global = 1, .grh.hop_limit = 1 },
	};
	struct ibv_port_attr port;

	if (ibv_query_port(pd->context, 1, &port) ||
	    ibv_query_gid(pd->context, 1, 0, &attr.ah_attr.grh.dgid))
		errx(1, "cannot query port 1");
	attr.ah_attr.dlid = port.lid;
	move_qp(qp, &attr, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
	move_qp(qp, &attr, IBV_QPS_RTR,
		IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
	move_qp(qp, &attr, IBV_QPS_RTS,
		IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
		IBV_QP_MAX_QP_RD_ATOMIC);
	return qp;
}

int main(void)
{
	static char tensor[TENSOR_BYTES];
	struct ibv_device **devices = made("ibv_get_device_list", ibv_get_device_list(NULL));

	if (!devices[0])
		errx(1, "there is no RDMA device");

	struct ibv_context *context = made("ibv_open_device", ibv_open_device(devices[0]));
	struct ibv_pd *pd = made("ibv_alloc_pd", ibv_alloc_pd(context));
	struct ibv_cq *cq = made("ibv_create_cq", ibv_create_cq(context, 1, NULL, NULL, 0));
	struct ibv_mr *host = made("ibv_reg_mr", ibv_reg_mr(pd, tensor, TENSOR_BYTES, 0));
	struct gpu_memory pool = gpu_alloc(POOL_BYTES);
	struct ibv_mr *gpu = made("ibv_reg_dmabuf_mr",
				  register_gpu_memory(pd, &pool, TENSOR_OFFSET, TENSOR_BYTES));
	struct ibv_sge sge = { (uintptr_t)tensor, TENSOR_BYTES, host->lkey };
	struct ibv_send_wr *refused, write = {
		.opcode = IBV_WR_RDMA_WRITE, .sg_list = &sge, .num_sge = 1,
		.wr.rdma = { pool.device_pointer + TENSOR_OFFSET, gpu->rkey },
	};
	struct ibv_wc wc;
	int polled;

	for (int i = 0; i < TENSOR_BYTES; i++)
		tensor[i] = i % 251;
	errno = ibv_post_send(loopback_qp(pd, cq), &write, &refused);
	if (errno)
		err(1, "ibv_post_send");
	do
		polled = ibv_poll_cq(cq, 1, &wc);
	while (!polled);
	if (polled < 0)
		errx(1, "ibv_poll_cq failed");
	if (wc.status != IBV_WC_SUCCESS)
		errx(1, "the write failed: %s", ibv_wc_status_str(wc.status));
	if (memcmp(pool.view + TENSOR_OFFSET, tensor, TENSOR_BYTES))
		errx(1, "the dma-buf has other bytes");
	printf("%d bytes arrived in the dma-buf\n", TENSOR_BYTES);
	return 0;
}
