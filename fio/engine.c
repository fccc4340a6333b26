// SPDX-License-Identifier: GPL-2.0-only
//
// Makes the Millrace initiator an external fio engine. This file includes fio's headers, so it
// and the shared object built from it are under fio's licence. src/lib.rs documents the calls.

#include <sys/wait.h>

#include "fio.h"
#include "optgroup.h"

struct millrace_engine;

enum millrace_operation { READ, WRITE, STABLE_WRITE, DISCARD, FLUSH };

struct millrace_completion {
	struct io_u *token;
	int error;
};

struct millrace_engine *millrace_open(const char *urls);
void millrace_close(struct millrace_engine *engine);
uint64_t millrace_size(struct millrace_engine *engine);
void *millrace_allocate(struct millrace_engine *engine, size_t len);
void millrace_queue(struct millrace_engine *engine, enum millrace_operation operation,
		    uint64_t offset, void *start, size_t len, struct io_u *token);
void millrace_commit(struct millrace_engine *engine);
size_t millrace_wait(struct millrace_engine *engine, size_t least, int64_t patience_ns);
struct millrace_completion millrace_reap(struct millrace_engine *engine);

struct settings {
	void *padding; // fio takes an offset of 0 to mean that an option has no place.
	char *url;
};

static struct fio_option options[] = {
	{
		.name = "url",
		.lname = "LUN URL",
		.type = FIO_OPT_STR_STORE,
		.off1 = offsetof(struct settings, url),
		.help = "The LUN, or several paths to it with spaces between them",
		.category = FIO_OPT_C_ENGINE,
		.group = FIO_OPT_G_INVALID,
	},
	{ .name = NULL },
};

static const char *url_of(struct thread_data *td)
{
	const struct settings *settings = td->eo;

	if (td->files_index == 1 && (settings->url || td->o.filename))
		return settings->url ? settings->url : td->files[0]->file_name;
	log_err("millrace: name one LUN with url=, or with filename= and a \\ before each colon\n");
	return NULL;
}

// fio asks for the size before it forks its jobs, and the initiator's threads would not survive
// that. So a child of our own logs in to find it. 0 means failure.
static uint64_t probe_size(const char *url)
{
	uint64_t size = 0;
	int ends[2];
	pid_t child;

	if (pipe(ends))
		return 0;
	child = fork();
	if (child == 0) {
		struct millrace_engine *engine = millrace_open(url);

		if (engine) {
			size = millrace_size(engine);
			millrace_close(engine);
		}
		_exit(write(ends[1], &size, sizeof(size)) != sizeof(size));
	}
	close(ends[1]);
	if (read(ends[0], &size, sizeof(size)) != sizeof(size))
		size = 0;
	close(ends[0]);
	if (child > 0)
		waitpid(child, NULL, 0);
	return size;
}

static int fail(struct thread_data *td)
{
	td_verror(td, ENXIO, "millrace");
	return 1;
}

static int setup(struct thread_data *td)
{
	const char *url = url_of(td);
	uint64_t size = !url ? 0 : td->io_ops_data ? millrace_size(td->io_ops_data) : probe_size(url);

	if (!size)
		return fail(td);
	td->files[0]->real_file_size = size;
	fio_file_set_size_known(td->files[0]);
	return 0;
}

static int init(struct thread_data *td)
{
	const char *url = url_of(td);

	td->io_ops_data = url ? millrace_open(url) : NULL;
	return td->io_ops_data ? 0 : fail(td);
}

static void cleanup(struct thread_data *td)
{
	if (td->io_ops_data)
		millrace_close(td->io_ops_data);
	td->io_ops_data = NULL;
}

static int allocate(struct thread_data *td, size_t len)
{
	td->orig_buffer = millrace_allocate(td->io_ops_data, len);
	return !td->orig_buffer;
}

// The buffers go when the engine is closed.
static void release(struct thread_data *td)
{
}

static int nothing_to_do(struct thread_data *td, struct fio_file *file)
{
	return 0;
}

static enum fio_q_status queue(struct thread_data *td, struct io_u *io_u)
{
	enum millrace_operation operation = FLUSH;

	fio_ro_check(td, io_u);
	if (io_u->ddir == DDIR_READ)
		operation = READ;
	else if (io_u->ddir == DDIR_WRITE)
		operation = td->o.sync_io ? STABLE_WRITE : WRITE;
	else if (io_u->ddir == DDIR_TRIM)
		operation = DISCARD;
	millrace_queue(td->io_ops_data, operation, io_u->offset, io_u->xfer_buf, io_u->xfer_buflen, io_u);
	return FIO_Q_QUEUED;
}

static int commit(struct thread_data *td)
{
	io_u_mark_submit(td, td->io_u_queued);
	millrace_commit(td->io_ops_data);
	return 0;
}

static int getevents(struct thread_data *td, unsigned int least, unsigned int most,
		     const struct timespec *patience)
{
	int64_t patience_ns = patience ? patience->tv_sec * 1000000000LL + patience->tv_nsec : -1;
	size_t ready = millrace_wait(td->io_ops_data, least, patience_ns);

	return ready < most ? ready : most;
}

// fio asks for each event once, in order.
static struct io_u *event(struct thread_data *td, int index)
{
	struct millrace_completion completion = millrace_reap(td->io_ops_data);

	completion.token->error = completion.error;
	return completion.token;
}

struct ioengine_ops ioengine = {
	.name = "millrace",
	.version = FIO_IOOPS_VERSION,
	.flags = FIO_DISKLESSIO | FIO_NODISKUTIL | FIO_NOEXTEND | FIO_RAWIO | FIO_MEMALIGN | FIO_NO_OFFLOAD,
	.setup = setup,
	.init = init,
	.cleanup = cleanup,
	.iomem_alloc = allocate,
	.iomem_free = release,
	.open_file = nothing_to_do,
	.close_file = nothing_to_do,
	.invalidate = nothing_to_do,
	.queue = queue,
	.commit = commit,
	.getevents = getevents,
	.event = event,
	.options = options,
	.option_struct_size = sizeof(struct settings),
};
