// libstdc++ 12 gave this one function a new symbol version, and the program needs nothing else that is newer
// than libstdc++ 11.
#include <condition_variable>

#if defined(_GLIBCXX_RELEASE) && _GLIBCXX_RELEASE == 12
#include <pthread.h>

void std::condition_variable::wait(unique_lock<mutex>& lock) {
  pthread_cond_wait(native_handle(), lock.mutex()->native_handle());
}
#endif
