/*
 * For an observer: what each process on the machine executed, and from which earlier exec it came.
 *
 * Nothing is sent. The observer looks a process up only if it has changed a watched file, so a busy
 * machine costs it nothing. An exec's id is its time. Where no exec was seen, a pid stands for one.
 */

#if OBSERVER_TREE
#define CPU_BITS 1023

struct truncation {
    u64 pid, file;
};

struct exec_scratch {
    struct ExecEntry entry;
    char text[2 * PATH_BYTES + 256];
    volatile u64 used;
};

BPF_TABLE("lru_hash", u64, struct ExecEntry, execs, KEPT_EXECS);
BPF_TABLE("lru_hash", u32, struct ProcessEntry, running, PID_SLOTS);
BPF_ARRAY(ended, struct ProcessEntry, PID_SLOTS);
/* The latest exec whose stdout or stderr went to each pipe or regular file */
BPF_TABLE("lru_hash", u64, u64, feeders, KEPT_EXECS);
/* When a process last truncated a watched file. fanotify reports that as it does an append. */
BPF_TABLE("lru_hash", struct truncation, u64, truncations, KEPT_EXECS);
BPF_ARRAY(exec_count, u64, 1);
BPF_PERCPU_ARRAY(exec_scratches, struct exec_scratch, 1);

static u64 inode_key(u64 inode)
{
    u64 device = read_u32(read_u64(inode + INODE_SUPER) + SUPER_DEVICE);
    return device << 32 ^ read_u64(inode + INODE_NUMBER);
}

/* A number for a pipe or a regular file, or else 0. */
static u64 stream_key(u64 file)
{
    u64 inode = read_u64(file + FILE_INODE);
    return file_type(inode) == S_IFREG || is_anonymous_pipe(inode) ? inode_key(inode) : 0;
}

/* That of stdin, if it is a pipe. */
static u64 input_key(void)
{
    u64 inode = read_u64(file_of(0) + FILE_INODE);
    return is_anonymous_pipe(inode) ? inode_key(inode) : 0;
}

/* The exec that a process ran before its last `since` execs. Its pid, if a probe was skipped. */
static u64 exec_of(u64 task, u64 since)
{
    u32 pid = visible_pid(task);
    struct ProcessEntry *known = running.lookup(&pid);
    if (!known || known->born != birth_time(task))
        return pid;
    return known->execs + since == read_u64(task + TASK_EXECS) ? known->exec : pid;
}

static void set_exec(u64 task, u64 exec)
{
    struct ProcessEntry entry = {.exec = exec, .born = birth_time(task), .pid = visible_pid(task)};
    u32 pid = entry.pid;
    entry.execs = read_u64(task + TASK_EXECS);
    if (pid)
        running.update(&pid, &entry);
}

int note_fork(struct bpf_raw_tracepoint_args *ctx)
{
    if (!(ctx->args[1] & CLONE_THREAD))
        set_exec(ctx->args[0], exec_of(bpf_get_current_task(), 0));
    return 0;
}

int note_exit(struct bpf_raw_tracepoint_args *ctx)
{
    u64 task = bpf_get_current_task();
    u32 pid = visible_pid(task), slot = pid % PID_SLOTS;
    struct ProcessEntry *last = ended.lookup(&slot);
    if (!pid || !last || read_u32(read_u64(task + TASK_SIGNAL) + SIGNAL_LIVE))
        return 0;
    /* Threads that exit together can each seem to be the last. */
    if (last->pid == pid && last->born == birth_time(task))
        return 0;
    *last = (struct ProcessEntry){.exec = exec_of(task, 0), .born = birth_time(task), .pid = pid};
    last->ended = bpf_ktime_get_ns();
    last->input = input_key();
    running.delete(&pid);
    return 0;
}

static void note_output(struct OutputEntry *output, u32 fd, u64 except)
{
    u64 parent = read_u64(bpf_get_current_task() + TASK_PARENT);
    u64 file = file_of(fd), key = stream_key(file);
    *output = (struct OutputEntry){};
    if (!key || key == except)
        return;
    u64 *before = feeders.lookup(&key);
    output->key = key;
    output->fed_before = before ? *before : 0;
    output->appends = !!(read_u32(file + FILE_FLAGS) & O_APPEND);
    output->is_inherited = file == file_in(parent, 1) || file == file_in(parent, 2);
}

int note_exec(struct bpf_raw_tracepoint_args *ctx)
{
    u32 zero = 0;
    u64 task = bpf_get_current_task(), *count = exec_count.lookup(&zero);
    struct exec_scratch *scratch = exec_scratches.lookup(&zero);
    if (!scratch || !count)
        return 0;
    u64 id = (bpf_ktime_get_ns() & ~(u64)CPU_BITS) | (bpf_get_smp_processor_id() & CPU_BITS);
    u64 parent = read_u64(task + TASK_PARENT), memory = read_u64(task + TASK_MM);
    struct ExecEntry *entry = &scratch->entry;
    entry->pid = visible_pid(task);
    entry->parent = visible_pid(parent);
    entry->previous = exec_of(task, 1);
    /* The kernel skipped its fork. */
    u32 pid = entry->pid;
    if (entry->previous == pid && !running.lookup(&pid) && entry->parent > 1)
        entry->previous = exec_of(parent, 0);
    entry->input = input_key();
    note_output(&entry->outputs[0], 1, 0);
    note_output(&entry->outputs[1], 2, entry->outputs[0].key);
    bpf_get_current_comm(entry->comm, sizeof(entry->comm));
    bpf_probe_read_kernel_str(entry->program, sizeof(entry->program),
                              (void *)read_u64(ctx->args[2] + EXEC_FILENAME));

    u64 fs = read_u64(task + TASK_FS);
    scratch->used = 0;
    add_path(scratch->text, &scratch->used, read_u64(fs + FS_CWD_DENTRY),
             read_u64(fs + FS_CWD_MOUNT));
    entry->cwd_bytes = scratch->used;
    bpf_probe_read_kernel(entry->cwd, sizeof(entry->cwd), scratch->text);

    u64 argv = read_u64(memory + MM_ARG_START), length = read_u64(memory + MM_ARG_END) - argv;
    if (length > sizeof(entry->argv))
        length = sizeof(entry->argv);
    entry->argv_bytes = read_user(entry->argv, length, (void *)argv) ? 0 : length;

    execs.update(&id, entry);
    set_exec(task, id);
#pragma unroll
    for (int stream = 0; stream < 2; stream++) {
        u64 key = entry->outputs[stream].key;
        if (key)
            feeders.update(&key, &id);
    }
    __sync_fetch_and_add(count, 1);
    return 0;
}

int note_truncate(struct bpf_raw_tracepoint_args *ctx)
{
    u64 inode = ctx->args[0], now = bpf_ktime_get_ns();
    if (!has_mark(inode, MARK_FILE) && !has_mark(folder_of(newest_name(inode)), MARK_FOLDER))
        return 0;
    struct truncation key = {visible_pid(bpf_get_current_task()), inode_key(inode)};
    if (read_u32(inode + INODE_LINKS))
        truncations.update(&key, &now);
    return 0;
}

/* Run by the observer itself, on a descriptor: whether anybody has that file mapped to write it. */
int is_mapped(struct bpf_raw_tracepoint_args *ctx)
{
    return (int)read_u32(read_u64(file_of(ctx->args[0]) + FILE_MAPPING) + MAPPING_WRITERS) > 0;
}
#endif
