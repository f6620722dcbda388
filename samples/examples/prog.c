// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Sends one message from node1 to node0 over an RC connection made with rdma_cm.
 * Build it with: gcc -o prog prog.c -lrdmacm -libverbs
 */
#include <err.h>
#include <errno.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SERVER "node0-ib"
#define PORT "7471"
#define CONNECT_TRIES 60

static char buffer[64];

/* Creates an endpoint for the server's address. rdma_cm supplies its PD, CQs and QP. */
static struct rdma_cm_id *create_endpoint(int flags)
{
	struct rdma_addrinfo hints = { .ai_flags = flags, .ai_port_space = RDMA_PS_TCP }, *address;
	struct ibv_qp_init_attr attr = {
		.qp_type = IBV_QPT_RC,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
	};
	struct rdma_cm_id *id;

	if (rdma_getaddrinfo(SERVER, PORT, &hints, &address))
		errx(1, "rdma_getaddrinfo: cannot resolve %s", SERVER);
	if (rdma_create_ep(&id, address, NULL, &attr))
		err(1, "rdma_create_ep");
	rdma_freeaddrinfo(address);
	return id;
}

static struct ibv_mr *register_buffer(struct rdma_cm_id *id)
{
	struct ibv_mr *mr = ibv_reg_mr(id->pd, buffer, sizeof(buffer), IBV_ACCESS_LOCAL_WRITE);

	if (!mr)
		err(1, "ibv_reg_mr");
	return mr;
}

static void check_completion(const char *what, const struct ibv_wc *wc)
{
	if (wc->status != IBV_WC_SUCCESS)
		errx(1, "%s completed with status %d: %s", what, wc->status,
		     ibv_wc_status_str(wc->status));
}

static void server(void)
{
	struct rdma_cm_id *listener = create_endpoint(RAI_PASSIVE), *id;
	struct rdma_cm_event *event;
	struct ibv_wc wc;

	if (rdma_listen(listener, 1))
		err(1, "rdma_listen");
	if (rdma_get_request(listener, &id))
		err(1, "rdma_get_request");
	/* Post the receive before accepting, so that it is there when the SEND arrives. */
	if (rdma_post_recv(id, NULL, buffer, sizeof(buffer), register_buffer(id)))
		err(1, "rdma_post_recv");
	if (rdma_accept(id, NULL))
		err(1, "rdma_accept");
	if (rdma_get_recv_comp(id, &wc) < 0)
		err(1, "rdma_get_recv_comp");
	check_completion("RECV", &wc);
	printf("received \"%.*s\"\n", (int)wc.byte_len, buffer);

	/* Keep the QP until the client disconnects: if our ACK is lost, it will retransmit. */
	if (rdma_get_cm_event(id->channel, &event))
		err(1, "rdma_get_cm_event");
	if (rdma_ack_cm_event(event))
		err(1, "rdma_ack_cm_event");
}

static void client(void)
{
	struct rdma_cm_id *id = create_endpoint(0);
	int length = snprintf(buffer, sizeof(buffer), "hello from node1");
	struct ibv_wc wc;

	/* The server may not be listening yet. A rejected endpoint cannot be used again. */
	for (int tries = 1; rdma_connect(id, NULL); tries++) {
		if (errno != ECONNREFUSED || tries == CONNECT_TRIES)
			err(1, "rdma_connect");
		rdma_destroy_ep(id);
		sleep(1);
		id = create_endpoint(0);
	}
	if (rdma_post_send(id, NULL, buffer, length, register_buffer(id), IBV_SEND_SIGNALED))
		err(1, "rdma_post_send");
	if (rdma_get_send_comp(id, &wc) < 0)
		err(1, "rdma_get_send_comp");
	check_completion("SEND", &wc);
	printf("sent \"%s\"\n", buffer);
	if (rdma_disconnect(id))
		err(1, "rdma_disconnect");
}

/* The kernel frees the endpoints and the MR when the process exits. */
int main(void)
{
	const char *node = getenv("FERRO_NODE");

	if (!node)
		errx(1, "set FERRO_NODE to 0 on the server and to 1 on the client");
	if (strcmp(node, "0") == 0)
		server();
	else
		client();
	return 0;
}
