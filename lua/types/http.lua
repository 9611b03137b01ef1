---@meta qhost.native.http
local http = {}

---@class qhost.HttpRequest
---@field url string
---@field stall_seconds integer how long the server may stay silent
---@field token? string a bearer token
---@field path? string the file that receives the body, after what it holds; nil asks for the headers alone

---@class qhost.HttpResponse
---@field status integer 0 if the exchange broke off
---@field failure? string why it did
---@field headers table<string, string> by lower-case name
---@field redirect? string an absolute URL, which has not been followed

---@class qhost.HttpClient
local HttpClient = {}

---@param request qhost.HttpRequest
---@param on_progress fun(file_size: number) also called while waiting; an error in it stops the request
---@return qhost.HttpResponse
function HttpClient:send(request, on_progress) end

function HttpClient:close() end

---@return qhost.HttpClient
function http.open() end

return http
