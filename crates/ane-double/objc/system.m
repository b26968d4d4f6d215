// What macOS itself provides and GNUstep lacks: the ARC entry points and IOSurface.

#import "system.h"
#include <pthread.h>

long *double_cell(const char *name) {
  static struct { char *name; long value; } cells[64];
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&lock);
  int at = 0;
  while (cells[at].name && strcmp(cells[at].name, name) != 0) at++;
  if (!cells[at].name) cells[at].name = strdup(name);
  pthread_mutex_unlock(&lock);
  return &cells[at].value;
}

@implementation Tracked
+ (id)allocWithZone:(NSZone *)zone {
  BUMP("objects", 1);
  return [super allocWithZone:zone];
}
- (void)dealloc {
  BUMP("objects", -1);
  [super dealloc];
}
@end

// Reference counting, under the names that objc2 calls.

id objc_retain(id object) { return [object retain]; }
id objc_retainAutoreleasedReturnValue(id object) { return objc_retain(object); }
void objc_release(id object) { [object release]; }
void CFRelease(id object) { objc_release(object); }

// GNUstep's +[NSAutoreleasePool new] is not safe on its first call from two threads.
void *objc_autoreleasePoolPush(void) { return [[NSAutoreleasePool alloc] init]; }
void objc_autoreleasePoolPop(NSAutoreleasePool *pool) { [pool drain]; }

// GCC's header has this function only inline, so the exported one needs another name in C.
Class exported_getClass(id object) __asm__("object_getClass");
Class exported_getClass(id object) { return object ? object->class_pointer : Nil; }

@implementation FlatSurface
- (void)dealloc {
  free(bytes);
  [super dealloc];
}
@end

static size_t property(NSDictionary *properties, NSString *key) {
  return [[properties objectForKey:key] unsignedLongValue];
}

FlatSurface *IOSurfaceCreate(NSDictionary *properties) {
  size_t size = property(properties, @"IOSurfaceAllocSize");
  BOOL flat = property(properties, @"IOSurfaceWidth") == size &&
              property(properties, @"IOSurfaceBytesPerRow") == size &&
              property(properties, @"IOSurfaceHeight") == 1 &&
              property(properties, @"IOSurfaceBytesPerElement") == 1;
  if (!flat || size == 0 || size > 1u << 30 || CELL("null_surface")) return nil;
  FlatSurface *surface = [[FlatSurface alloc] init];
  surface->size = CELL("short_surface") ? size / 2 : size;
  surface->bytes = aligned_alloc(4096, surface->size);
  // Nothing promises that a new surface is clean.
  memset(surface->bytes, 0xa5, surface->size);
  return surface;
}

size_t IOSurfaceGetAllocSize(FlatSurface *surface) { return surface->size; }
void *IOSurfaceGetBaseAddress(FlatSurface *surface) { return surface->bytes; }

static long weight(uint32_t options) { return options == 1 ? ReadLock : WriteLock; }

int IOSurfaceLock(FlatSurface *surface, uint32_t options, uint32_t *seed) {
  if (CELL("lock_fails")) return (int)0xe00002cc;
  __atomic_add_fetch(&surface->locks, weight(options), __ATOMIC_SEQ_CST);
  return 0;
}

int IOSurfaceUnlock(FlatSurface *surface, uint32_t options, uint32_t *seed) {
  __atomic_sub_fetch(&surface->locks, weight(options), __ATOMIC_SEQ_CST);
  return 0;
}
