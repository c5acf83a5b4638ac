/* Hides AVX-512, VNNI and AMX from a process, for LD_PRELOAD on Linux.

   ONNX Runtime has no setting for this. Linux can turn each CPUID instruction into a signal, so
   that every library in the process gets the answers of an AVX2 processor. */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static void answer(int number, siginfo_t *about, void *context) {
    greg_t *saved = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (about->si_code != SI_KERNEL || *(unsigned short *)saved[REG_RIP] != 0xA20F) {
        signal(number, SIG_DFL); /* A real crash */
        return;
    }
    unsigned leaf = saved[REG_RAX], part = saved[REG_RCX], a, b, c, d;
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
    __cpuid_count(leaf, part, a, b, c, d);
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
    if (leaf == 7 && part == 0) b &= ~0xDC230000, c &= ~0x5842, d &= ~0x03C0010C;
    if (leaf == 7 && part == 1) a = d = 0;
    saved[REG_RAX] = a, saved[REG_RBX] = b, saved[REG_RCX] = c, saved[REG_RDX] = d;
    saved[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
    struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
    sigaction(SIGSEGV, &action, NULL);
    if (syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0)) {
        perror("This processor or kernel cannot hide instructions");
        _exit(1);
    }
}
