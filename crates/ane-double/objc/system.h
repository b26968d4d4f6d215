#import <Foundation/Foundation.h>

typedef struct __IOSurface *IOSurfaceRef;

// A named integer that tests read or set: a count of events, or a fault that is switched on.
long *double_cell(const char *name);
#define CELL(name) __atomic_load_n(double_cell(name), __ATOMIC_SEQ_CST)
#define BUMP(name, by) __atomic_add_fetch(double_cell(name), by, __ATOMIC_SEQ_CST)

// Keeps the cell "objects" equal to the number of its living instances.
@interface Tracked : NSObject
@end

// What each kind of lock adds to a surface's count, so that an unlock of the wrong kind shows.
enum { WriteLock = 1, ReadLock = 1 << 16 };

@interface FlatSurface : Tracked {
@public
  unsigned char *bytes;
  size_t size;
  long locks;
}
@end
