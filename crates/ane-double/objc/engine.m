// The private classes, as public reports describe them. With CHANGED_API, as a later system might
// have them: one class gone, one method gone, and one method with another type.
//
// The driver never reads a program, so here a program is a JSON script:
//   "attributes"                     what modelAttributes gives after a load
//   "compile", "load", "evaluate"    the failures of a model's first calls of that kind, each
//                                    {"domain", "code", "text"}, or null for no NSError
//   "identifier"                     replaces the hash that names the staging folder
// Running it adds the first byte of the weight file to input i, giving output i.
//
// With a backend set, a program is real MIL. The backend writes its script and does its arithmetic.

#import "system.h"
#include <stdbool.h>
#include <unistd.h>

static NSString *const WeightsPath = @"@model_path/weights/weight.bin";

typedef struct { unsigned char *start; size_t length; } Bytes;
typedef struct {
  Bytes (*script)(Bytes text, Bytes blob);
  bool (*run)(long program, const Bytes *inputs, const Bytes *outputs);
} Backend;

static const Backend *backend(void) { return (const Backend *)CELL("backend"); }

static Bytes bytesOf(NSData *data) { return (Bytes){(unsigned char *)[data bytes], [data length]}; }

static BOOL failWith(NSError **error, NSString *domain, NSInteger code, NSString *text) {
  NSDictionary *info = [NSDictionary dictionaryWithObject:text forKey:NSLocalizedDescriptionKey];
  *error = [NSError errorWithDomain:domain code:code userInfo:info];
  return NO;
}

static BOOL misuse(NSError **error, NSString *text) { return failWith(error, @"misuse", 0, text); }

@interface _ANEDeviceInfo : NSObject
@end
@implementation _ANEDeviceInfo
+ (BOOL)hasANE { return !CELL("no_engine"); }
+ (unsigned)numANEs { return 1; }
+ (unsigned)numANECores { return 16; }
+ (NSString *)aneSubType { return @"h14"; }
+ (NSString *)buildVersion { return @"24G84"; }
#ifndef CHANGED_API
+ (BOOL)isVirtualMachine { return CELL("virtual") != 0; }
#endif
@end

@interface _ANEIOSurfaceObject : Tracked {
@public
  FlatSurface *surface;
}
@end
@implementation _ANEIOSurfaceObject
+ (id)objectWithIOSurface:(IOSurfaceRef)handle {
  if (CELL("nil_wrapper")) return nil;
  _ANEIOSurfaceObject *wrapper = [[[self alloc] init] autorelease];
  // Not retained: keeping the surface alive is the caller's duty.
  wrapper->surface = (FlatSurface *)handle;
  return wrapper;
}
@end

#ifndef CHANGED_API
@interface _ANERequest : Tracked {
@public
  NSDictionary *inputs, *outputs;
}
@end
@implementation _ANERequest
+ (id)requestWithInputs:(NSArray *)inputs
           inputIndices:(NSArray *)inputIndices
                outputs:(NSArray *)outputs
          outputIndices:(NSArray *)outputIndices
          weightsBuffer:(id)weights
              perfStats:(id)statistics
         procedureIndex:(NSNumber *)procedure {
  if (CELL("nil_request") || ![procedure isEqual:[NSNumber numberWithInt:0]]) return nil;
  _ANERequest *request = [[[self alloc] init] autorelease];
  request->inputs = [[NSDictionary alloc] initWithObjects:inputs forKeys:inputIndices];
  request->outputs = [[NSDictionary alloc] initWithObjects:outputs forKeys:outputIndices];
  return request;
}
- (void)dealloc {
  [inputs release];
  [outputs release];
  [super dealloc];
}
@end
#endif

@interface _ANEInMemoryModelDescriptor : Tracked {
@public
  NSData *text, *blob;
  NSDictionary *script;
}
@end
@implementation _ANEInMemoryModelDescriptor
+ (id)modelWithMILText:(NSData *)text weights:(NSDictionary *)weights optionsPlist:(id)options {
  if (![text isKindOfClass:[NSData class]] || !weights || [text length] == 0) return nil;
  NSDictionary *file = [weights objectForKey:WeightsPath];
  if ([weights count] != (file ? 1 : 0) || (file && [file count] != 2)) return nil;
  _ANEInMemoryModelDescriptor *descriptor = [[[self alloc] init] autorelease];
  descriptor->text = [text retain];
  descriptor->blob = [[file objectForKey:@"data"] retain];
  if (backend()) {
    Bytes script = backend()->script(bytesOf(text), bytesOf(descriptor->blob));
    text = [NSData dataWithBytes:script.start length:script.length];
  }
  descriptor->script = [[NSJSONSerialization JSONObjectWithData:text options:0 error:NULL] retain];
  return descriptor;
}
- (void)dealloc {
  [text release];
  [blob release];
  [script release];
  [super dealloc];
}
@end

// The identifiers of the programs that the system has compiled.
static NSMutableSet *cache;

static unsigned long checksum(NSData *data) {
  unsigned long sum = getpid();
  const unsigned char *bytes = [data bytes];
  for (NSUInteger at = 0; at < [data length]; at++) sum = sum * 1099511628211ul + bytes[at];
  return sum;
}

#ifndef CHANGED_API
// Lists the surfaces of a request by index. It fails if the host holds a lock that it must not.
static BOOL list(NSDictionary *wrappers, BOOL mayBeRead, Bytes *into) {
  for (NSNumber *index in wrappers) {
    FlatSurface *surface = ((_ANEIOSurfaceObject *)[wrappers objectForKey:index])->surface;
    if (mayBeRead ? surface->locks % ReadLock : surface->locks) return NO;
    into[[index intValue]] = (Bytes){surface->bytes, surface->size};
  }
  return YES;
}
#endif

@interface _ANEInMemoryModel : Tracked {
  _ANEInMemoryModelDescriptor *source;
  long compiles, loads, evaluations;
  BOOL loaded;
}
@end
@implementation _ANEInMemoryModel
+ (void)initialize {
  if (!cache) cache = [[NSMutableSet alloc] init];
}

+ (id)inMemoryModelWithDescriptor:(_ANEInMemoryModelDescriptor *)descriptor {
  if (CELL("nil_model")) return nil;
  _ANEInMemoryModel *model = [[[self alloc] init] autorelease];
  model->source = [descriptor retain];
  return model;
}

// As on a Mac, this does not unload.
- (void)dealloc {
  [source release];
  [super dealloc];
}

- (NSString *)hexStringIdentifier {
  return [source->script objectForKey:@"identifier"]
             ?: [NSString stringWithFormat:@"%lX_%lX_0", checksum(source->text), checksum(source->blob)];
}

- (NSString *)staged:(NSString *)file {
  NSString *folder = [NSTemporaryDirectory() stringByAppendingPathComponent:[self hexStringIdentifier]];
  return [folder stringByAppendingPathComponent:file];
}

- (BOOL)isStaged {
  NSData *text = [NSData dataWithContentsOfFile:[self staged:@"model.mil"]];
  NSData *blob = [NSData dataWithContentsOfFile:[self staged:@"weights/weight.bin"]];
  return [source->text isEqual:text] && (source->blob ? [source->blob isEqual:blob] : !blob);
}

- (BOOL)passes:(NSString *)stage call:(long *)calls error:(NSError **)error {
  NSArray *failures = [source->script objectForKey:stage];
  NSUInteger call = __atomic_fetch_add(calls, 1, __ATOMIC_SEQ_CST);
  if (call >= [failures count]) return YES;
  id failure = [failures objectAtIndex:call];
  if (failure == [NSNull null]) return NO;
  return failWith(error, [failure objectForKey:@"domain"], [[failure objectForKey:@"code"] intValue],
                  [failure objectForKey:@"text"]);
}

- (BOOL)compiledModelExists {
  @synchronized(cache) {
    return [cache containsObject:[self hexStringIdentifier]];
  }
}

- (void)purgeCompiledModel {
  BUMP("purges", 1);
  @synchronized(cache) {
    [cache removeObject:[self hexStringIdentifier]];
  }
}

- (BOOL)compileWithQoS:(unsigned)qos options:(NSDictionary *)options error:(NSError **)error {
  BUMP("compiles", 1);
  if (qos != 21 || !options) return misuse(error, @"bad arguments");
  if (CELL("crash_in_compile")) _exit(9);
  BOOL alone = BUMP("compiling", 1) == 1;
  usleep(1000);
  BUMP("compiling", -1);
  if (!alone) return misuse(error, @"two compiles at once");
  if (![self isStaged]) return misuse(error, @"verifyBundleAtPath: invalid model");
  [source->text writeToFile:[self staged:@"net.plist"] atomically:NO];
  if (![self passes:@"compile" call:&compiles error:error]) return NO;
  @synchronized(cache) {
    [cache addObject:[self hexStringIdentifier]];
  }
  return YES;
}

- (BOOL)loadWithQoS:(unsigned)qos options:(NSDictionary *)options error:(NSError **)error {
  BUMP("loads", 1);
  if (qos != 21 || !options || loaded) return misuse(error, @"bad arguments");
  if (![self compiledModelExists] || (CELL("stale_cache") && compiles == 0))
    return failWith(error, @"com.apple.appleneuralengine", 10, @"verifyBundleAtPath: invalid model");
  if (CELL("evicted") && compiles == 0)
    return failWith(error, @"com.apple.appleneuralengine", 53, @"must re-compile");
  if (CELL("engine_full"))
    return failWith(error, @"com.apple.appleneuralengine", 54, @"no ANE resources");
  if (![self passes:@"load" call:&loads error:error]) return NO;
  BUMP("programs", 1);
  return loaded = YES;
}

#ifdef CHANGED_API
- (BOOL)unloadWithQoS:(double)qos error:(NSError **)error {
  return NO;
}
#else
- (BOOL)unloadWithQoS:(unsigned)qos error:(NSError **)error {
  if (!loaded) return misuse(error, @"not loaded");
  [[NSFileManager defaultManager] removeItemAtPath:[self staged:@""] error:NULL];
  BUMP("programs", -1);
  loaded = NO;
  return YES;
}

- (NSDictionary *)modelAttributes {
  return loaded ? [source->script objectForKey:@"attributes"] : [NSDictionary dictionary];
}

- (BOOL)evaluateWithQoS:(unsigned)qos
                options:(NSDictionary *)options
                request:(_ANERequest *)request
                  error:(NSError **)error {
  if (qos != 21 || !options || !loaded) return misuse(error, @"bad arguments");
  // Stays alive, and so counts as a leak, unless the caller has a pool.
  [[[Tracked alloc] init] autorelease];
  BUMP("evaluations", 1);
  while (CELL("hang")) usleep(1000);
  if (![self passes:@"evaluate" call:&evaluations error:error]) return NO;
  NSUInteger inputs = [request->inputs count], outputs = [request->outputs count];
  Bytes from[inputs], to[outputs];
  if (!list(request->inputs, YES, from) || !list(request->outputs, NO, to))
    return misuse(error, @"a surface is locked");
  if (backend()) return backend()->run([[source->script objectForKey:@"program"] longValue], from, to);
  unsigned char addend = [source->blob length] ? *bytesOf(source->blob).start : 0;
  for (NSUInteger port = 0; port < outputs; port++)
    for (size_t at = 0; at < MIN(from[port].length, to[port].length); at++)
      to[port].start[at] = from[port].start[at] + addend;
  return YES;
}
#endif
@end
