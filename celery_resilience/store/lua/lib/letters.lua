-- Dead letters.
--
-- letter:ID        hash  record, message, group, has_canvas, uncertain, run, failed_at
-- letters:GROUP    zset  letter -> when it last failed

local letters = {}

function letters.exists(id)
  return call('EXISTS', P .. 'letter:' .. id) == 1
end

-- Whether the run `token` wrote this letter, so that its script is being repeated.
function letters.written_by(id, token)
  return call('HGET', P .. 'letter:' .. id, 'run') == token
end

function letters.has_canvas(id)
  return call('HGET', P .. 'letter:' .. id, 'has_canvas') == '1'
end

-- Its job has succeeded, or its key has been finished by another job.
function letters.resolve(id)
  local group = call('HGET', P .. 'letter:' .. id, 'group')
  if group then
    call('ZREM', P .. 'letters:' .. group, id)
    call('DEL', P .. 'letter:' .. id)
  end
end

-- Its replay ended with neither a success nor a failure: it was revoked.
function letters.reopen(id)
end

function letters.mark_uncertain(id, uncertain)
  call('HSET', P .. 'letter:' .. id, 'uncertain', uncertain and 1 or 0)
end

-- Writes a job's letter, or updates the one that it has.
function letters.put(fields, token, record, message)
  letters.resolve(fields.id)
  call('HSET', P .. 'letter:' .. fields.id, 'record', record, 'message', message,
    'group', fields.group, 'has_canvas', fields.has_canvas and 1 or 0, 'run', token, 'failed_at', now)
  call('ZADD', P .. 'letters:' .. fields.group, now, fields.id)
end
