// SRP's verb pattern with no storage work, between two processes in the lab: the fabric's limit.
// It prints operations per second. With -w, each read's buffer gets a memory window of its own,
// which is invalidated when its place in the queue is next used.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#define CK(x)                                                                                                          \
  do {                                                                                                                 \
    if (!(x)) {                                                                                                        \
      printf("FAIL line %d %s: %s\n", __LINE__, #x, strerror(errno));                                                  \
      exit(1);                                                                                                         \
    }                                                                                                                  \
  } while (0)

static inline double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec / 1e9;
}

static inline struct rdma_cm_event *ev(struct rdma_event_channel *c, int want) {
  struct rdma_cm_event *e;
  CK(!rdma_get_cm_event(c, &e));
  if (e->event != want) {
    printf("FAIL got %s status %d\n", rdma_event_str(e->event), e->status);
    exit(1);
  }
  return e;
}

static const char usage[] =
    "verbs [-o read|write] [-s bytes] [-d depth] [-p busy|sleep|yield] [-b most ops per post]\n"
    "      [-g signal every Nth SEND] [-i (inline small SENDs)] [-w] [-t seconds] [-P port]\n";

enum { SQ = 2048 };

int wr, size = 4096, depth = 1, batch = 1, sig = 1, inl, windows, port = 7471;
double secs = 1;
char *addr = "192.0.2.1", *styles = "sleep";

struct cmd {
  uint64_t va;
  uint32_t rkey, stop;
};

static void run(int tgt, int ready) {
  char style = styles[0];
  struct rdma_event_channel *ch = rdma_create_event_channel();
  struct rdma_cm_id *id;
  struct rdma_cm_event *e;
  CK(ch && !rdma_create_id(ch, &id, 0, RDMA_PS_TCP));
  struct sockaddr_in a = {AF_INET, htons(port), {inet_addr(addr)}};
  if (tgt) {
    CK(!rdma_bind_addr(id, (void *)&a));
    CK(!rdma_listen(id, 1));
    CK(write(ready, "", 1) == 1);
    e = ev(ch, RDMA_CM_EVENT_CONNECT_REQUEST);
    id = e->id;
    rdma_ack_cm_event(e);
  } else {
    CK(!rdma_resolve_addr(id, 0, (void *)&a, 3000));
    rdma_ack_cm_event(ev(ch, RDMA_CM_EVENT_ADDR_RESOLVED));
    CK(!rdma_resolve_route(id, 3000));
    rdma_ack_cm_event(ev(ch, RDMA_CM_EVENT_ROUTE_RESOLVED));
  }
  struct ibv_pd *pd = ibv_alloc_pd(id->verbs);
  struct ibv_comp_channel *cc = ibv_create_comp_channel(id->verbs);
  struct ibv_cq *cq = ibv_create_cq(id->verbs, SQ + 2 * depth, 0, cc, 0);
  CK(cq);
  // Slots 0..2*depth-1 receive; the next depth hold data; the last depth hold outgoing IUs.
  size_t slot = (size + 68 + 4095) & ~4095;
  char *buf = aligned_alloc(4096, slot * 4 * depth);
  memset(buf, 0, slot * 4 * depth);
  int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_MW_BIND;
  struct ibv_mr *mr = ibv_reg_mr(pd, buf, slot * 4 * depth, rights);
  CK(mr);
  struct ibv_mw *mw[depth];
  for (int i = 0; windows && i < depth; i++)
    CK(mw[i] = ibv_alloc_mw(pd, IBV_MW_TYPE_2));
#define AT(i) ((uintptr_t)buf + slot * (i))
  CK(!rdma_create_qp(id, pd,
                     &(struct ibv_qp_init_attr){
                         .send_cq = cq, .recv_cq = cq, .cap = {SQ, 2 * depth, 1, 1, 64}, .qp_type = IBV_QPT_RC}));
  struct ibv_recv_wr *br;
  struct ibv_send_wr *bs;
#define RECV(i)                                                                                                        \
  CK(!ibv_post_recv(                                                                                                   \
      id->qp, &(struct ibv_recv_wr){.wr_id = i, .sg_list = &(struct ibv_sge){AT(i), slot, mr->lkey}, .num_sge = 1},    \
      &br))
  for (int i = 0; i < 2 * depth; i++)
    RECV(i);
  struct rdma_conn_param p = {.retry_count = 7, .rnr_retry_count = 7};
  CK(!(tgt ? rdma_accept(id, &p) : rdma_connect(id, &p)));
  rdma_ack_cm_event(ev(ch, RDMA_CM_EVENT_ESTABLISHED));
  struct cmd todo[depth];
  long in = 0, out = 0, base = -1;
  int used = 0, unsig = 0, armed = 0, stop = 0;
  double start = now(), t0 = 0;
  for (;;) {
    for (int n; (n = tgt ? in - out : stop ? 0 : depth - (out - in)) > 0 && used + 3 * batch < SQ;) {
      if (n > batch)
        n = batch;
      struct ibv_send_wr w[3 * n];
      struct ibv_sge s[3 * n];
      int k = 0;
      for (; n--; k++) {
        int i = out++ % depth, len = tgt ? 36 : wr ? 68 + size : 64;
        uint32_t key = mr->rkey;
        if (!tgt && windows) {
          if (out > depth) {
            w[k] = (struct ibv_send_wr){.next = w + k + 1, .opcode = IBV_WR_LOCAL_INV, .invalidate_rkey = mw[i]->rkey};
            k++;
            unsig++;
          }
          key = ibv_inc_rkey(mw[i]->rkey);
          w[k] = (struct ibv_send_wr){.next = w + k + 1,
                                      .opcode = IBV_WR_BIND_MW,
                                      .bind_mw = {mw[i], key, {mr, AT(2 * depth + i), size, IBV_ACCESS_REMOTE_WRITE}}};
          k++;
          unsig++;
        }
        if (!tgt)
          *(struct cmd *)AT(3 * depth + i) = (struct cmd){AT(2 * depth + i), key};
        else if (!wr) {
          s[k] = (struct ibv_sge){AT(2 * depth + i), size, mr->lkey};
          w[k] = (struct ibv_send_wr){.next = w + k + 1,
                                      .sg_list = s + k,
                                      .num_sge = 1,
                                      .opcode = IBV_WR_RDMA_WRITE,
                                      .wr.rdma = {todo[i].va, todo[i].rkey}};
          k++;
          unsig++;
        }
        s[k] = (struct ibv_sge){AT(3 * depth + i), len, mr->lkey};
        w[k] = (struct ibv_send_wr){.next = w + k + 1,
                                    .sg_list = s + k,
                                    .num_sge = 1,
                                    .opcode = IBV_WR_SEND,
                                    .send_flags = inl && len <= 64 ? IBV_SEND_INLINE : 0};
        unsig++;
        if (out % sig == 0) {
          w[k].send_flags |= IBV_SEND_SIGNALED;
          w[k].wr_id = unsig;
          unsig = 0;
        }
      }
      w[k - 1].next = 0;
      used += k;
      CK(!(errno = ibv_post_send(id->qp, w, &bs)));
      while (k--)
        if (w[k].opcode == IBV_WR_BIND_MW)
          w[k].bind_mw.mw->rkey = w[k].bind_mw.rkey;
    }
    struct ibv_wc c[64];
    int n = ibv_poll_cq(cq, 64, c);
    CK(n >= 0);
    for (int i = 0; i < n; i++) {
      if (c[i].status) {
        printf("FAIL %s: %s\n", tgt ? "target" : "initiator", ibv_wc_status_str(c[i].status));
        exit(1);
      }
      if (c[i].opcode != IBV_WC_RECV) {
        used -= c[i].wr_id;
        continue;
      }
      if (tgt) {
        if (!c[i].byte_len) {
          rdma_disconnect(id);
          return;
        }
        todo[in % depth] = *(struct cmd *)AT(c[i].wr_id);
      }
      in++;
      RECV(c[i].wr_id);
    }
    if (n && !tgt) {
      double t = now();
      if (base < 0) {
        if (t - start > secs / 5)
          base = in, t0 = t;
      } else if (!stop && t - t0 >= secs) {
        stop = 1;
        printf("%.0f\n", (in - base) / (t - t0));
      }
      if (stop && in == out) {
        CK(!ibv_post_send(id->qp, &(struct ibv_send_wr){.opcode = IBV_WR_SEND}, &bs));
        ev(ch, RDMA_CM_EVENT_DISCONNECTED);
        rdma_disconnect(id);
        return;
      }
    }
    if (n)
      continue;
    if (style == 'y')
      sched_yield();
    else if (style == 's') {
      if (!armed) {
        CK(!ibv_req_notify_cq(cq, 0));
        armed = 1;
      } else {
        struct ibv_cq *q;
        void *x;
        CK(!ibv_get_cq_event(cc, &q, &x));
        ibv_ack_cq_events(q, 1);
        armed = 0;
      }
    }
  }
}

int main(int c, char **v) {
  setlinebuf(stdout);
  for (int o; (o = getopt(c, v, "o:s:d:p:b:g:iwt:P:")) > 0;)
    switch (o) {
    case 'o':
      wr = *optarg == 'w';
      break;
    case 's':
      size = atoi(optarg);
      break;
    case 'd':
      depth = atoi(optarg);
      break;
    case 'p':
      styles = optarg;
      break;
    case 'b':
      batch = atoi(optarg);
      break;
    case 'g':
      sig = atoi(optarg);
      break;
    case 'i':
      inl = 1;
      break;
    case 't':
      secs = atof(optarg);
      break;
    case 'w':
      windows = 1;
      break;
    case 'P':
      port = atoi(optarg);
      break;
    default:
      fputs(usage, stderr);
      return 2;
    }
  if (depth < 1 || batch < 1 || batch > 256 || sig < 1 || sig > 256) {
    fputs(usage, stderr);
    return 2;
  }
  int p[2], st;
  char b;
  CK(!pipe(p));
  pid_t t = fork();
  alarm(secs * 1.2 + 8);
  if (!t) {
    run(1, p[1]);
    return 0;
  }
  close(p[1]);
  CK(read(p[0], &b, 1) == 1);
  run(0, -1);
  waitpid(t, &st, 0);
  return !!st;
}
