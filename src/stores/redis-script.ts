/** A call ends early once its replies pass this size, and the rest of its steps are sent again. */
export const MAX_CALL_BYTES = 1024 * 1024;

/** Each step's letter, its function in the script, and its share of KEYS and ARGV. */
export const STEPS = {
  g: { name: 'get', keys: 1, args: 0 },
  c: { name: 'create', keys: 1, args: 2 },
  r: { name: 'replace', keys: 1, args: 3 },
  f: { name: 'spend', keys: 2, args: 4 },
  o: { name: 'open', keys: 1, args: 3 },
  s: { name: 'set', keys: 1, args: 2 },
};

export type StepLetter = keyof typeof STEPS;

const DISPATCH = Object.entries(STEPS)
  .map(
    ([letter, { name, keys, args }]) =>
      `if letter == '${letter}' then step, keys, args = ${name}, ${keys}, ${args}`,
  )
  .join('\n  else');

/**
 * Runs a batch of the steps in `Store`. ARGV[1] has a letter for each step, and each takes its share of KEYS
 * and ARGV in turn. A step replies 1 (written), 0 (empty), { value, ttl }, or the text of its own error.
 */
export const SCRIPT = `
local call, KEYS, ARGV = redis.call, KEYS, ARGV
local replyBytes, clock = 0

-- In microseconds, and never the same twice, so that forms opened in one batch keep their order.
local function now()
  if not clock then
    local time = call('TIME')
    clock = time[1] * 1000000 + time[2]
  end
  clock = clock + 1
  return clock
end

local function found(key, value)
  if not value then return 0 end
  replyBytes = replyBytes + #value
  return { value, call('PTTL', key) }
end

local function write(key, value, ttl)
  if ttl == '0' then call('DEL', key) else call('SET', key, value, 'PX', ttl) end
  return 1
end

local function get(k)
  return found(KEYS[k], call('GET', KEYS[k]))
end

local function set(k, a)
  return write(KEYS[k], ARGV[a], ARGV[a + 1])
end

local function create(k, a)
  local value = call('SET', KEYS[k], ARGV[a], 'PX', ARGV[a + 1], 'NX', 'GET')
  return value and found(KEYS[k], value) or 1
end

-- An error rolls nothing back, so the form closes last, after the write that a full Redis refuses.
local function spend(k, a)
  local opened = call('ZSCORE', KEYS[k + 1], ARGV[a + 2])
  if not opened or opened + ARGV[a + 3] * 1000 <= now() then return get(k) end
  local reply = create(k, a)
  if reply == 1 then call('ZREM', KEYS[k + 1], ARGV[a + 2]) end
  return reply
end

local function replace(k, a)
  local value, expected = call('GET', KEYS[k]), ARGV[a + 2]
  if value and value:sub(1, #expected) == expected then return set(k, a) end
  return found(KEYS[k], value)
end

local function open(k, a)
  local key, ttl = KEYS[k], ARGV[a + 1]
  call('ZADD', key, string.format('%d', now()), ARGV[a])
  local size = call('ZCARD', key)
  if size == 1 then call('PEXPIRE', key, ttl) else call('PEXPIRE', key, ttl, 'GT') end
  if size > tonumber(ARGV[a + 2]) then call('ZREMRANGEBYRANK', key, '0', -1 - ARGV[a + 2]) end
  return 1
end

local letters, replies, k, a = ARGV[1], {}, 1, 2
for i = 1, #letters do
  local letter, step, keys, args = letters:sub(i, i)
  ${DISPATCH} end
  local ok, reply = pcall(step, k, a)
  replies[i] = ok and reply or tostring(type(reply) == 'table' and reply.err or reply)
  if replyBytes > ${MAX_CALL_BYTES} then break end
  k, a = k + keys, a + args
end
return replies
`;
