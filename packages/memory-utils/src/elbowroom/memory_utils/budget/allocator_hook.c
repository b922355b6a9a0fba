// Intercepts the calls of PyTorch's CPU allocator to posix_memalign, and fails those that would exceed a limit.
// It is written in C because it runs on any thread, without the GIL, and must not swallow a Ctrl-C.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <malloc.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// From this many bytes up, reading the size of the process costs little compared with using the tensor.
#define LARGE (1L << 20)

static atomic_long limit, calls;
static atomic_long credit;  // This many bytes may be allocated before the next full measurement.
// These are the resident and mapped bytes that belonged neither to malloc nor to a file when the hook was installed.
static long first_other, first_mapped;
static void **slot, *original;  // The slot is the entry for posix_memalign in libc10's global offset table.
static int is_read_only;

struct process { long resident, from_files, writable; };
struct heap { long in_use, mapped; };

static struct process process(void) {
    char text[128] = {0};
    long resident = 0, shared = 0, data = 0, page = getpagesize();
    int file = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);  // Reopening keeps this right after a fork.
    if (read(file, text, sizeof text - 1) > 0) sscanf(text, "%*d %ld %ld %*d %*d %ld", &resident, &shared, &data);
    close(file);
    return (struct process){resident * page, shared * page, data * page};
}

static struct heap heap(void) {
#if __GLIBC_PREREQ(2, 33)
    struct mallinfo2 info = mallinfo2();
    return (struct heap){info.uordblks + info.hblkhd, info.arena + info.hblkhd};
#else
    return (struct heap){0, 0};
#endif
}

static long larger(long one, long other) { return one > other ? one : other; }

// A tensor is not resident until it is written to, so what malloc has handed out counts too.
static long used(void) {
    struct process now = process();
    struct heap usage = heap();
    long unmapped = larger(first_mapped - (now.writable - usage.mapped), 0);
    return larger(now.resident, now.from_files + usage.in_use + larger(first_other - unmapped, 0));
}

static int fits(long size) {
    if ((credit -= size) >= 0 && (size < LARGE || process().resident + size <= limit)) return 1;
    long room = limit - used() - size;
    if (room < 0) {
        malloc_trim(0);
        room = limit - used() - size;
    }
    credit = larger(room / 2, 0);
    return room >= 0;
}

static int hook(void **result, size_t alignment, size_t size) {
    calls++;
    return size <= (size_t)limit && fits(size) ? posix_memalign(result, alignment, size) : ENOMEM;
}

static void *address(struct dl_phdr_info *library, ElfW(Addr) value) {
    return (void *)(value < library->dlpi_addr ? library->dlpi_addr + value : value);  // Some loaders relocate it.
}

static int find_slot(struct dl_phdr_info *library, size_t size, void *unused) {
    const char *name = strrchr(library->dlpi_name, '/');
    if (!name || strcmp(name, "/libc10.so")) return 0;
    ElfW(Addr) table[DT_NUM] = {0}, sealed_start = 0, sealed_end = 0;
    for (const ElfW(Phdr) *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++) {
        ElfW(Addr) start = library->dlpi_addr + part->p_vaddr;
        if (part->p_type == PT_GNU_RELRO) sealed_start = start, sealed_end = (start + part->p_memsz) & -getpagesize();
        if (part->p_type == PT_DYNAMIC)
            for (ElfW(Dyn) *entry = (void *)start; entry->d_tag; entry++)
                if (entry->d_tag < DT_NUM) table[entry->d_tag] = entry->d_un.d_val;
    }
    ElfW(Rela) *imports = address(library, table[DT_JMPREL]);
    ElfW(Sym) *symbols = address(library, table[DT_SYMTAB]);
    const char *names = address(library, table[DT_STRTAB]);
    for (size_t index = 0; index < table[DT_PLTRELSZ] / sizeof *imports; index++)
        if (!strcmp(names + symbols[ELF64_R_SYM(imports[index].r_info)].st_name, "posix_memalign"))
            slot = (void **)(library->dlpi_addr + imports[index].r_offset);
    is_read_only = sealed_start <= (ElfW(Addr))slot && (ElfW(Addr))slot < sealed_end;
    return 1;
}

static int point_slot_at(void *function) {
    void *page = (void *)((ElfW(Addr))slot & -getpagesize());
    if (is_read_only && mprotect(page, getpagesize(), PROT_READ | PROT_WRITE)) return 0;
    __atomic_store_n(slot, function, __ATOMIC_SEQ_CST);
    if (is_read_only) mprotect(page, getpagesize(), PROT_READ);
    return 1;
}

// Installs the hook with a limit, or removes it if the limit is negative. Returns whether that succeeded.
int set_limit(long bytes) {
    if (!slot) dl_iterate_phdr(find_slot, NULL);
    if (!slot) return 0;
    if (bytes < 0) return *slot != hook || point_slot_at(original);
    limit = bytes;
    credit = 0;
    if (*slot == hook) return 1;
    malloc_trim(0);
    struct process now = process();
    struct heap usage = heap();
    first_other = now.resident - now.from_files - usage.in_use;
    first_mapped = now.writable - usage.mapped;
    original = *slot;
    return point_slot_at(hook);
}

long call_count(void) { return calls; }
