// Runs the Arm kernels under qemu, on the memory of the test process at the other end of stdin and stdout.
//
// The kernels follow that process's pointers. Each first touch of a page faults, and the handler fetches the page to the
// same address. After a call, every page goes back. arm.py is the other end.
#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>

constexpr uint64_t kPageBytes = 4096;
char* pages[1 << 20];
uint64_t page_count;

void fetch_page(int, siginfo_t* fault, void*) {
  char* page = reinterpret_cast<char*>(reinterpret_cast<uint64_t>(fault->si_addr) / kPageBytes * kPageBytes);
  mmap(page, kPageBytes, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  fwrite(&page, sizeof page, 1, stdout);
  fflush(stdout);
  if (fread(page, kPageBytes, 1, stdin) != 1) _exit(1);
  pages[page_count++] = page;
}

// glibc's own uses the instruction `dc zva`, which qemu does not resume correctly after a fault.
extern "C" void* memset(void* to, int byte, size_t size) {
  for (size_t i = 0; i < size; ++i) static_cast<volatile char*>(to)[i] = byte;
  return to;
}

// The arguments are the library's path, and then the names of its functions, which a call chooses by number.
int main(int, char** arguments) {
  using Function = void (*)(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t);  // one that takes fewer ignores the rest
  void* const library = dlopen(arguments[1], RTLD_NOW);
  struct sigaction on_fault = {};
  on_fault.sa_sigaction = fetch_page;
  on_fault.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &on_fault, nullptr);

  const uint64_t done = 0;
  for (uint64_t call[6];;) {
    fwrite(&done, sizeof done, 1, stdout);
    for (uint64_t i = 0; i < page_count; ++i) {
      fwrite(pages[i], kPageBytes, 1, stdout);
      munmap(pages[i], kPageBytes);
    }
    fflush(stdout);
    page_count = 0;
    if (fread(call, sizeof call, 1, stdin) != 1) return 0;
    reinterpret_cast<Function>(dlsym(library, arguments[2 + call[0]]))(call[1], call[2], call[3], call[4], call[5]);
  }
}
